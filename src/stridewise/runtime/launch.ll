; Launches from Python. The caller starts threads, which share out the tasks of a kernel that has
; one parallel op. On a busy machine a thread may start milliseconds late. So the caller waits
; only for those that have entered, and the launch is then closed.

; The next task; the cores that are in use; the descriptor; the words; whether any thread worked;
; twice the helpers that have entered, plus 1 once closed; the threads that refer to this record;
; the threads that are yet to be started.
%Launch = type {i64, [16 x i64], ptr, ptr, i64, i64, i64, i64}

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_destroy(ptr)

@set_cores = global ptr null                     ; pthread_attr_setaffinity_np, if there is one

define internal void @share(ptr %team, ptr %task, ptr %record, i64 %count, i64 %grain) {
entry:
  %launch = call ptr @word(ptr %team, i64 1)
  %scratch = call ptr @word(ptr %team, i64 3)
  br label %next
next:
  %n = atomicrmw add ptr %launch, i64 1 monotonic
  %more = icmp ult i64 %n, %count
  br i1 %more, label %run, label %exit
run:
  call void %task(ptr %record, i64 %n, ptr %scratch)
  br label %next
exit:
  ret void
}

; Runs tasks until none is left. A thread that gets no scratch leaves them to the others.
define internal void @work(ptr %launch) {
entry:
  %team = alloca %Team
  %buffers = alloca [2 x ptr]
  %descriptor.at = call ptr @word(ptr %launch, i64 17)
  %descriptor = load %Descriptor, ptr %descriptor.at
  %bytes = extractvalue %Descriptor %descriptor, 2
  %arena = call ptr @take_arena(i64 %bytes)
  %refused = icmp eq ptr %arena, null
  br i1 %refused, label %exit, label %run
run:
  %scratch = call ptr @word(ptr %arena, i64 1)
  %t1 = insertvalue %Team {ptr @share, ptr null, ptr null, ptr null, i64 0, i64 0}, ptr %launch, 1
  %t2 = insertvalue %Team %t1, ptr %scratch, 3
  store %Team %t2, ptr %team
  %words = call ptr @word(ptr %launch, i64 18)
  %both = insertvalue [2 x ptr] zeroinitializer, ptr %words, 0
  store [2 x ptr] %both, ptr %buffers
  %kernel = extractvalue %Descriptor %descriptor, 0
  call void %kernel(ptr %buffers, ptr null, ptr %team)
  store atomic i64 0, ptr %arena release, align 8
  %worked = getelementptr %Launch, ptr %launch, i32 0, i32 4
  store atomic i64 1, ptr %worked monotonic, align 8
  br label %exit
exit:
  ret void
}

; Keeps a new thread off the team's cores, if others are allowed. Linux takes an idle core of a
; virtual machine for a busy one, and would queue the thread behind the one that starts it.
define internal void @avoid_cores(ptr %attributes, ptr %cores) {
  %mask = alloca %Cores
  %set = load ptr, ptr @set_cores
  %known = icmp ne ptr %set, null
  br i1 %known, label %ask, label %exit
ask:
  store %Cores zeroinitializer, ptr %mask
  %get = call ptr @word(ptr @scheduler, i64 1)
  call i32 %get(i32 0, i64 128, ptr %mask)
  %allowed = load %Cores, ptr %mask
  %taken = load volatile %Cores, ptr %cores, align 8
  %others = xor %Cores %taken, splat (i64 -1)
  %free = and %Cores %allowed, %others
  %bits = call i64 @llvm.vector.reduce.or(%Cores %free)
  %any = icmp ne i64 %bits, 0
  br i1 %any, label %restrict, label %exit
restrict:
  store %Cores %free, ptr %mask
  call i32 %set(ptr %attributes, i64 128, ptr %mask)
  br label %exit
exit:
  ret void
}

; Starts a helper, if one is still wanted. If the system refuses it, the others do its share.
define internal void @start_helper(ptr %launch) {
  %thread.at = alloca ptr
  %attributes = alloca [16 x i64]                 ; room for any system's pthread_attr_t
  %wanted.at = getelementptr %Launch, ptr %launch, i32 0, i32 7
  %users = getelementptr %Launch, ptr %launch, i32 0, i32 6
  %wanted = atomicrmw sub ptr %wanted.at, i64 1 monotonic
  %any = icmp sgt i64 %wanted, 0
  br i1 %any, label %start, label %exit
start:
  atomicrmw add ptr %users, i64 1 monotonic
  call i32 @pthread_attr_init(ptr %attributes)
  %cores = getelementptr %Launch, ptr %launch, i32 0, i32 1
  call void @avoid_cores(ptr %attributes, ptr %cores)
  %status = call i32 @pthread_create(ptr %thread.at, ptr %attributes, ptr @helper_thread, ptr %launch)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %detach, label %undo
detach:
  %thread = load ptr, ptr %thread.at
  call i32 @pthread_detach(ptr %thread)
  br label %exit
undo:
  atomicrmw sub ptr %users, i64 1 monotonic
  br label %exit
exit:
  ret void
}

; Each member starts up to three more, so that a large team starts in logarithmic time.
define internal void @take_part(ptr %launch) {
  call void @start_helper(ptr %launch)
  call void @start_helper(ptr %launch)
  call void @start_helper(ptr %launch)
  call void @work(ptr %launch)
  ret void
}

define internal void @release_launch(ptr %launch) {
  %users = getelementptr %Launch, ptr %launch, i32 0, i32 6
  %before = atomicrmw sub ptr %users, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  %garbage = select i1 %last, ptr %launch, ptr null
  call void @free(ptr %garbage)
  ret void
}

define internal ptr @helper_thread(ptr %launch) {
  %cores = getelementptr %Launch, ptr %launch, i32 0, i32 1
  call void @spread(ptr %cores)
  %state = getelementptr %Launch, ptr %launch, i32 0, i32 5
  %before = atomicrmw add ptr %state, i64 2 acquire
  %closed = trunc i64 %before to i1
  br i1 %closed, label %exit, label %work
work:
  call void @take_part(ptr %launch)
  br label %exit
exit:
  atomicrmw sub ptr %state, i64 2 release
  call void @release_launch(ptr %launch)
  ret ptr null
}

; Returns 0 if there was no memory for the kernel's scratch, and so nothing ran.
define i64 @launch(ptr %descriptor, ptr %words, i64 %threads) {
entry:
  %end = getelementptr %Launch, ptr null, i32 1
  %bytes = ptrtoint ptr %end to i64
  %launch = call ptr @calloc(i64 1, i64 %bytes)
  %refused = icmp eq ptr %launch, null
  br i1 %refused, label %exhausted, label %run
exhausted:
  ret i64 0
run:
  %helpers = sub i64 %threads, 1
  %l1 = insertvalue %Launch zeroinitializer, ptr %descriptor, 2
  %l2 = insertvalue %Launch %l1, ptr %words, 3
  %l3 = insertvalue %Launch %l2, i64 1, 6
  %l4 = insertvalue %Launch %l3, i64 %helpers, 7
  store %Launch %l4, ptr %launch
  %cores = getelementptr %Launch, ptr %launch, i32 0, i32 1
  call i1 @core_is_taken(ptr %cores)
  call void @take_part(ptr %launch)
  %state = getelementptr %Launch, ptr %launch, i32 0, i32 5
  atomicrmw or ptr %state, i64 1 monotonic
  br label %await
await:
  %spins = phi i64 [0, %run], [%spun, %await]
  call void @pause(i64 %spins)
  %spun = add i64 %spins, 1
  %now = load atomic i64, ptr %state acquire, align 8
  %all_left = icmp eq i64 %now, 1
  br i1 %all_left, label %exit, label %await
exit:
  %worked = call ptr @word(ptr %launch, i64 19)
  %result = ptrtoint ptr %worked to i64
  call void @release_launch(ptr %launch)
  ret i64 %result
}
