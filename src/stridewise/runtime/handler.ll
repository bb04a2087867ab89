; The native half of the bridge to XLA: the FFI handler, and teams of threads. It is compiled
; together with memory.ll. Nothing here takes Python's lock. XLA's structures are those of
; xla/ffi/api/c_api.h, read as arrays of 8-byte words.

; Kernel; arena bytes; scratch bytes; threads; the bytes of each result, or null if all are small.
%Descriptor = type {ptr, i64, i64, i64, ptr}
; A kernel that XLA may call. Call sites in live executables, or -1 if it is unloaded; the next
; entry; the key. Entries are never freed.
%Entry = type {%Descriptor, i64, ptr, [64 x i8]}
%Team = type {ptr, ptr, ptr, ptr, i64, i64}      ; @parallel, call frame, job, scratch, its bytes, threads
%Line = type [15 x i64]                          ; keeps what different threads write apart
%Cores = type <16 x i64>                         ; a cpu_set_t
; The tickets of its share that are left, as two halves: the first, and one past the last. Then its
; job, its scratch, its number, and whether it is scheduled.
%Member = type {i64, ptr, ptr, i64, i64, [11 x i64]}
; Tickets done; the number of the phase; finished; the phase's task, record, count and grain;
; members; users; the cores that the team is on; each member.
%Job = type {i64, %Line, i64, i64, ptr, ptr, i64, i64, i64, i64, %Line, [16 x i64], [0 x %Member]}

@registry = global ptr null                      ; the newest %Entry; only Python adds any
@scheduler = global [3 x ptr] zeroinitializer    ; sched_getcpu, _getaffinity and _setaffinity, if any
@state_type = global i64 0                       ; set by XLA
@no_memory = private constant [51 x i8] c"stridewise: a kernel's scratch cannot be allocated\00"
@no_kernel = private constant [71 x i8] c"stridewise: a kernel was not compiled in this process, or was unloaded\00"

declare i32 @memcmp(ptr, ptr, i64)
declare ptr @calloc(i64, i64)
declare i32 @sched_yield()

define internal ptr @word(ptr %base, i64 %n) alwaysinline {
  %at = getelementptr ptr, ptr %base, i64 %n
  %value = load ptr, ptr %at
  ret ptr %value
}

; Calls the API function in a slot, on a record of (size, extension, %first, %a, %b, %out).
define internal {ptr, ptr} @api(ptr %frame, i64 %slot, ptr %first, ptr %a, ptr %b) alwaysinline {
  %api = call ptr @word(ptr %frame, i64 2)
  %function = call ptr @word(ptr %api, i64 %slot)
  %v1 = insertvalue [6 x ptr] zeroinitializer, ptr inttoptr (i64 48 to ptr), 0
  %v2 = insertvalue [6 x ptr] %v1, ptr %first, 2
  %v3 = insertvalue [6 x ptr] %v2, ptr %a, 3
  %v4 = insertvalue [6 x ptr] %v3, ptr %b, 4
  %record = alloca [6 x ptr]
  store [6 x ptr] %v4, ptr %record
  %error = call ptr %function(ptr %record)
  %out = call ptr @word(ptr %record, i64 5)
  %r1 = insertvalue {ptr, ptr} poison, ptr %error, 0
  %r2 = insertvalue {ptr, ptr} %r1, ptr %out, 1
  ret {ptr, ptr} %r2
}

; For calls that we can do without: says whether it worked, and destroys the error if not.
define internal i1 @try(ptr %frame, i64 %slot, ptr %a, ptr %b) {
  %context = call ptr @word(ptr %frame, i64 3)
  %result = call {ptr, ptr} @api(ptr %frame, i64 %slot, ptr %context, ptr %a, ptr %b)
  %error = extractvalue {ptr, ptr} %result, 0
  %worked = icmp eq ptr %error, null
  br i1 %worked, label %exit, label %destroy
destroy:
  call {ptr, ptr} @api(ptr %frame, i64 8, ptr %error, ptr null, ptr null)
  br label %exit
exit:
  ret i1 %worked
}

; ---- Teams. Each member has a share of the tickets, which is the same in every step of a time ----
; ---- loop, so its part of a grid stays in its own cache. Then it takes from the others' ends. ----
; ---- Threads wait for work and never for each other: the caller can finish alone.             ----

define internal void @run_tasks(ptr %task, ptr %record, i64 %first, i64 %stop, ptr %scratch) {
entry:
  br label %next
next:
  %n = phi i64 [%first, %entry], [%after, %next]
  call void %task(ptr %record, i64 %n, ptr %scratch)
  %after = add i64 %n, 1
  %more = icmp ult i64 %after, %stop
  br i1 %more, label %next, label %exit
exit:
  ret void
}

; Empties a share from its front or its back, and says how many tickets this thread has run. The
; phase cannot change until those are reported.
define internal i64 @empty_share(ptr %job, ptr %share, i1 %from_back, ptr %scratch) {
entry:
  br label %look
look:
  %taken = phi i64 [0, %entry], [%taken, %claim], [%more, %run]
  %range = load atomic i64, ptr %share monotonic, align 8
  %front = and i64 %range, u0xffffffff
  %back = lshr i64 %range, 32
  %any = icmp ult i64 %front, %back
  br i1 %any, label %claim, label %exit
claim:
  %change = select i1 %from_back, i64 -4294967296, i64 1
  %rest = add i64 %range, %change
  %claimed = cmpxchg ptr %share, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue {i64, i1} %claimed, 1
  br i1 %won, label %run, label %look
run:
  %phase.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %phase = load {ptr, ptr, i64, i64}, ptr %phase.at
  %task = extractvalue {ptr, ptr, i64, i64} %phase, 0
  %record = extractvalue {ptr, ptr, i64, i64} %phase, 1
  %count = extractvalue {ptr, ptr, i64, i64} %phase, 2
  %grain = extractvalue {ptr, ptr, i64, i64} %phase, 3
  %last = sub i64 %back, 1
  %ticket = select i1 %from_back, i64 %last, i64 %front
  %first = mul i64 %ticket, %grain
  %end = add i64 %first, %grain
  %stop = call i64 @llvm.umin(i64 %end, i64 %count)
  call void @run_tasks(ptr %task, ptr %record, i64 %first, i64 %stop, ptr %scratch)
  %more = add i64 %taken, 1
  br label %look
exit:
  ret i64 %taken
}

; Runs a member's own tickets and then any others, and says how many it ran.
define internal i64 @take_tickets(ptr %job, i64 %number, ptr %scratch) {
entry:
  %members.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %members = load i64, ptr %members.at
  br label %next
next:
  %n = phi i64 [0, %entry], [%after, %next]
  %before = phi i64 [0, %entry], [%total, %next]
  %ahead = add i64 %number, %n
  %owner = urem i64 %ahead, %members
  %share = getelementptr %Job, ptr %job, i32 0, i32 12, i64 %owner
  %is_stolen = icmp ne i64 %n, 0
  %taken = call i64 @empty_share(ptr %job, ptr %share, i1 %is_stolen, ptr %scratch)
  %total = add i64 %before, %taken
  %after = add i64 %n, 1
  %more = icmp ult i64 %after, %members
  br i1 %more, label %next, label %exit
exit:
  ret i64 %total
}

; Cuts the tickets into a share for each of the first %wanted members.
define internal void @deal(ptr %job, i64 %tickets, i64 %wanted) {
entry:
  br label %next
next:
  %n = phi i64 [0, %entry], [%after, %next]
  %front = phi i64 [0, %entry], [%back, %next]
  %after = add i64 %n, 1
  %scaled = mul i64 %after, %tickets
  %back = udiv i64 %scaled, %wanted
  %high = shl i64 %back, 32
  %range = or i64 %high, %front
  %share = getelementptr %Job, ptr %job, i32 0, i32 12, i64 %n
  store atomic i64 %range, ptr %share release, align 8
  %more = icmp ult i64 %after, %wanted
  br i1 %more, label %next, label %exit
exit:
  ret void
}

; A helper may start after the call has returned, so the job is on the heap, and counted.
define internal void @leave(ptr %job) {
  %users = getelementptr %Job, ptr %job, i32 0, i32 9
  %before = atomicrmw sub ptr %users, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  %garbage = select i1 %last, ptr %job, ptr null
  call void @free(ptr %garbage)
  ret void
}

define internal void @pause(i64 %spins) alwaysinline {
  %phase = and i64 %spins, 4095
  %patient = icmp ne i64 %phase, 4095
  br i1 %patient, label %exit, label %yield
yield:
  call i32 @sched_yield()
  br label %exit
exit:
  ret void
}

; Marks the core that this thread is on, and says whether a member of the team had done so before.
define internal i1 @core_is_taken(ptr %cores) {
  %getcpu = load ptr, ptr @scheduler
  %known = icmp ne ptr %getcpu, null
  br i1 %known, label %mark, label %exit
mark:
  %core = call i32 %getcpu()
  %number = zext i32 %core to i64
  %high = lshr i64 %number, 6
  %word = and i64 %high, 15
  %low = and i64 %number, 63
  %bit = shl i64 1, %low
  %at = getelementptr i64, ptr %cores, i64 %word
  %before = atomicrmw or ptr %at, i64 %bit monotonic
  %own = and i64 %before, %bit
  %taken = icmp ne i64 %own, 0
  ret i1 %taken
exit:
  ret i1 false
}

; Linux often wakes a thread on its waker's core, and takes tens of milliseconds to part the two.
; So a helper that finds its core taken moves to a free one, then restores its affinity mask.
define internal void @spread(ptr %cores) {
  %allowed = alloca %Cores
  %free = alloca %Cores
  %crowded = call i1 @core_is_taken(ptr %cores)
  br i1 %crowded, label %ask, label %exit
ask:
  %get = call ptr @word(ptr @scheduler, i64 1)
  %status = call i32 %get(i32 0, i64 128, ptr %allowed)
  %told = icmp eq i32 %status, 0
  br i1 %told, label %move, label %exit
move:
  %taken = load volatile %Cores, ptr %cores, align 8
  %others = xor %Cores %taken, splat (i64 -1)
  %mine = load %Cores, ptr %allowed
  %wanted = and %Cores %mine, %others
  store %Cores %wanted, ptr %free
  %set = call ptr @word(ptr @scheduler, i64 2)
  call i32 %set(i32 0, i64 128, ptr %free)        ; refused if no core is free
  call i32 %set(i32 0, i64 128, ptr %allowed)
  call i1 @core_is_taken(ptr %cores)
  br label %exit
exit:
  ret void
}

; A helper thread. It polls between the steps of a time loop, and leaves when the call ends or
; has had no work for it for a while.
define internal void @help(ptr %helper) {
entry:
  %job = call ptr @word(ptr %helper, i64 1)
  %scratch = call ptr @word(ptr %helper, i64 2)
  %number.at = getelementptr %Member, ptr %helper, i32 0, i32 3
  %number = load i64, ptr %number.at
  %phase.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %finished.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %cores = getelementptr %Job, ptr %job, i32 0, i32 11
  call void @spread(ptr %cores)
  br label %poll
poll:
  %idle = phi i64 [0, %entry], [0, %work], [%longer, %wait]
  %seen = phi i64 [0, %entry], [%phase, %work], [%seen, %wait]
  %phase = load atomic i64, ptr %phase.at acquire, align 8
  %is_new = icmp ne i64 %phase, %seen
  br i1 %is_new, label %work, label %check
work:
  %taken = call i64 @take_tickets(ptr %job, i64 %number, ptr %scratch)
  atomicrmw add ptr %job, i64 %taken release
  br label %poll
check:
  %finished = load atomic i64, ptr %finished.at monotonic, align 8
  %over = icmp ne i64 %finished, 0
  %bored = icmp ugt i64 %idle, 200000
  %going = or i1 %over, %bored
  br i1 %going, label %exit, label %wait
wait:
  call void @pause(i64 %idle)
  %longer = add i64 %idle, 1
  br label %poll
exit:
  %scheduled = getelementptr %Member, ptr %helper, i32 0, i32 4
  store atomic i64 0, ptr %scheduled release, align 8
  call void @leave(ptr %job)
  ret void
}

; Schedules each helper below %wanted that is not already at work.
define internal void @recruit(ptr %frame, ptr %job, ptr %scratch, i64 %stride, i64 %wanted) {
entry:
  %users = getelementptr %Job, ptr %job, i32 0, i32 9
  br label %next
next:
  %last = phi i64 [0, %entry], [%n, %check], [%n, %yield], [%n, %undo]
  %n = add i64 %last, 1
  %more = icmp ult i64 %n, %wanted
  br i1 %more, label %check, label %exit
check:
  %helper = getelementptr %Job, ptr %job, i32 0, i32 12, i64 %n
  %scheduled = getelementptr %Member, ptr %helper, i32 0, i32 4
  %was = load atomic i64, ptr %scheduled acquire, align 8
  %absent = icmp eq i64 %was, 0
  br i1 %absent, label %schedule, label %next
schedule:
  %offset = mul i64 %n, %stride
  %own = getelementptr i8, ptr %scratch, i64 %offset
  %h1 = insertvalue {ptr, ptr, i64, i64} {ptr null, ptr null, i64 0, i64 1}, ptr %job, 0
  %h2 = insertvalue {ptr, ptr, i64, i64} %h1, ptr %own, 1
  %h3 = insertvalue {ptr, ptr, i64, i64} %h2, i64 %n, 2
  %fields = getelementptr %Member, ptr %helper, i32 0, i32 1
  store {ptr, ptr, i64, i64} %h3, ptr %fields
  atomicrmw add ptr %users, i64 1 monotonic
  %accepted = call i1 @try(ptr %frame, i64 17, ptr @help, ptr %helper)
  br i1 %accepted, label %yield, label %undo
yield:
  call i32 @sched_yield()                         ; if it woke on this core, let it move away
  br label %next
undo:
  atomicrmw sub ptr %users, i64 1 monotonic
  br label %next
exit:
  ret void
}

; Makes the job on first use. Without a pool or memory for it, the team is the caller alone.
define internal void @form(ptr %team, ptr %frame) {
  %pool.at = alloca i64
  store i64 1, ptr %pool.at
  call i1 @try(ptr %frame, i64 18, ptr %pool.at, ptr null)
  %pool = load i64, ptr %pool.at
  %threads.at = getelementptr %Team, ptr %team, i32 0, i32 5
  %planned = load i64, ptr %threads.at
  %threads = call i64 @llvm.umin(i64 %pool, i64 %planned)
  %end = getelementptr %Job, ptr null, i32 0, i32 12, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  %job = call ptr @calloc(i64 1, i64 %bytes)
  %failed = icmp eq ptr %job, null
  %members = select i1 %failed, i64 1, i64 %threads
  store i64 %members, ptr %threads.at
  br i1 %failed, label %exit, label %keep
keep:
  %job.at = getelementptr %Team, ptr %team, i32 0, i32 2
  store ptr %job, ptr %job.at
  %users = getelementptr %Job, ptr %job, i32 0, i32 9
  store i64 1, ptr %users
  %members.at = getelementptr %Job, ptr %job, i32 0, i32 8
  store i64 %members, ptr %members.at
  %cores = getelementptr %Job, ptr %job, i32 0, i32 11
  call i1 @core_is_taken(ptr %cores)
  br label %exit
exit:
  ret void
}

; Runs tasks 0..%count-1, each thread taking %grain in a row, and returns when all are done.
define internal void @parallel(ptr %team, ptr %task, ptr %record, i64 %count, i64 %grain) {
entry:
  %frame = call ptr @word(ptr %team, i64 1)
  %scratch = call ptr @word(ptr %team, i64 3)
  %several = icmp ugt i64 %count, %grain
  br i1 %several, label %gather, label %alone
gather:
  %existing = call ptr @word(ptr %team, i64 2)
  %new = icmp eq ptr %existing, null
  br i1 %new, label %form, label %count_heads
form:
  call void @form(ptr %team, ptr %frame)
  br label %count_heads
count_heads:
  %members = load %Team, ptr %team
  %job = extractvalue %Team %members, 2
  %stride = extractvalue %Team %members, 4
  %threads = extractvalue %Team %members, 5
  %has_helpers = icmp ugt i64 %threads, 1
  %fits = icmp ult i64 %count, u0x100000000       ; in half of a share
  %shared = and i1 %has_helpers, %fits
  br i1 %shared, label %publish, label %alone
alone:
  call void @run_tasks(ptr %task, ptr %record, i64 0, i64 %count, ptr %scratch)
  ret void
publish:
  %highest = sub i64 %count, 1
  %full = udiv i64 %highest, %grain
  %tickets = add i64 %full, 1
  %p1 = insertvalue {ptr, ptr, i64, i64} poison, ptr %task, 0
  %p2 = insertvalue {ptr, ptr, i64, i64} %p1, ptr %record, 1
  %p3 = insertvalue {ptr, ptr, i64, i64} %p2, i64 %count, 2
  %p4 = insertvalue {ptr, ptr, i64, i64} %p3, i64 %grain, 3
  %wanted = call i64 @llvm.umin(i64 %threads, i64 %tickets)
  %number.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %phase = getelementptr %Job, ptr %job, i32 0, i32 4
  %previous = load atomic i64, ptr %number.at monotonic, align 8
  %number = add i64 %previous, 1
  store atomic i64 0, ptr %job monotonic, align 8
  store {ptr, ptr, i64, i64} %p4, ptr %phase
  call void @deal(ptr %job, i64 %tickets, i64 %wanted)
  store atomic i64 %number, ptr %number.at release, align 8
  call void @recruit(ptr %frame, ptr %job, ptr %scratch, i64 %stride, i64 %wanted)
  %own = call i64 @take_tickets(ptr %job, i64 0, ptr %scratch)
  %others = sub i64 %tickets, %own
  br label %await
await:
  %spins = phi i64 [0, %publish], [%spun, %await]
  call void @pause(i64 %spins)
  %spun = add i64 %spins, 1
  %done = load atomic i64, ptr %job acquire, align 8
  %all = icmp eq i64 %done, %others
  br i1 %all, label %exit, label %await
exit:
  ret void
}

; ---- The handler. ----

; Copies the data pointers of the frame's list of buffers whose length is at %word.
define internal void @list_buffers(ptr %frame, i64 %word, ptr %to) {
entry:
  %list = getelementptr i64, ptr %frame, i64 %word
  %count = load i64, ptr %list
  %buffers = call ptr @word(ptr %list, i64 2)
  br label %test
test:
  %n = phi i64 [0, %entry], [%next, %copy]
  %more = icmp ult i64 %n, %count
  br i1 %more, label %copy, label %exit
copy:
  %buffer = call ptr @word(ptr %buffers, i64 %n)
  %data = call ptr @word(ptr %buffer, i64 3)
  %slot = getelementptr ptr, ptr %to, i64 %n
  store ptr %data, ptr %slot
  %next = add i64 %n, 1
  br label %test
exit:
  ret void
}

define internal ptr @fail(ptr %frame, ptr %message, i64 %code) {
  %status = inttoptr i64 %code to ptr
  %made = call {ptr, ptr} @api(ptr %frame, i64 6, ptr %message, ptr %status, ptr null)
  %error = extractvalue {ptr, ptr} %made, 0
  ret ptr %error
}

; At registration XLA calls each handler once with only an extension, to ask for its metadata.
; We answer with version 0.3, the oldest whose layouts we use: jaxlib rejects any newer than its own.
define internal i1 @answers_handshake(ptr %frame) alwaysinline {
  %extension = call ptr @word(ptr %frame, i64 1)
  %asked = icmp ne ptr %extension, null
  br i1 %asked, label %answer, label %exit
answer:
  %metadata = call ptr @word(ptr %extension, i64 3)
  %fields = getelementptr i64, ptr %metadata, i64 1
  %type = load i64, ptr @state_type
  %values = insertvalue [5 x i64] [i64 24, i64 0, i64 u0x300000000, i64 0, i64 0], i64 %type, 4
  store [5 x i64] %values, ptr %fields
  br label %exit
exit:
  ret i1 %asked
}

; XLA calls this once for each call site, as it builds or loads an executable. The site's state
; becomes the entry with its key. Were this Python, it would swallow a Ctrl-C during a compilation.
define ptr @instantiate(ptr %frame) {
entry:
  %arguments = alloca [6 x ptr]
  %greeted = call i1 @answers_handshake(ptr %frame)
  br i1 %greeted, label %exit, label %read
read:
  %attributes = call ptr @word(ptr %frame, i64 20)
  %span = call ptr @word(ptr %attributes, i64 0)
  %text = load {ptr, i64}, ptr %span
  %key = extractvalue {ptr, i64} %text, 0
  %length = extractvalue {ptr, i64} %text, 1
  %newest = load atomic ptr, ptr @registry acquire, align 8
  %is_key = icmp eq i64 %length, 64
  br i1 %is_key, label %search, label %missing
search:
  %kernel = phi ptr [%newest, %read], [%next, %compare]
  %ended = icmp eq ptr %kernel, null
  br i1 %ended, label %missing, label %compare
compare:
  %next.at = getelementptr %Entry, ptr %kernel, i32 0, i32 2
  %next = load ptr, ptr %next.at
  %name = getelementptr %Entry, ptr %kernel, i32 0, i32 3
  %order = call i32 @memcmp(ptr %name, ptr %key, i64 64)
  %found = icmp eq i32 %order, 0
  br i1 %found, label %check, label %search
check:
  %sites.at = getelementptr %Entry, ptr %kernel, i32 0, i32 1
  %sites = load atomic i64, ptr %sites.at acquire, align 8
  %loaded = icmp sge i64 %sites, 0
  br i1 %loaded, label %count, label %missing
count:
  %more = add i64 %sites, 1
  %outcome = cmpxchg ptr %sites.at, i64 %sites, i64 %more acquire monotonic
  %counted = extractvalue {i64, i1} %outcome, 1
  br i1 %counted, label %set_state, label %check
set_state:
  %context = call ptr @word(ptr %frame, i64 3)
  %a1 = insertvalue [6 x ptr] [ptr inttoptr (i64 48 to ptr), ptr null, ptr null, ptr null, ptr @state_type, ptr null], ptr %context, 2
  %a2 = insertvalue [6 x ptr] %a1, ptr %kernel, 5
  store [6 x ptr] %a2, ptr %arguments
  %api = call ptr @word(ptr %frame, i64 2)
  %set = call ptr @word(ptr %api, i64 13)
  %error = call ptr %set(ptr %arguments)
  ret ptr %error
missing:
  %failure = call ptr @fail(ptr %frame, ptr @no_kernel, i64 13)
  ret ptr %failure
exit:
  ret ptr null
}

; XLA has destroyed the executable that a call site was in.
define void @forget(ptr %kernel) {
  %sites = getelementptr %Entry, ptr %kernel, i32 0, i32 1
  atomicrmw sub ptr %sites, i64 1 release
  ret void
}

; Returns 1 if no executable calls the kernel. Then none can begin to, and Python may unload it.
define i32 @retire(ptr %kernel) {
  %sites = getelementptr %Entry, ptr %kernel, i32 0, i32 1
  %outcome = cmpxchg ptr %sites, i64 0, i64 -1 acq_rel monotonic
  %retired = extractvalue {i64, i1} %outcome, 1
  %answer = zext i1 %retired to i32
  ret i32 %answer
}

define ptr @execute(ptr %frame) {
entry:
  %team = alloca %Team
  %unused = alloca %Arena
  %greeted = call i1 @answers_handshake(ptr %frame)
  br i1 %greeted, label %exit, label %find
find:
  %context = call ptr @word(ptr %frame, i64 3)
  %state = call {ptr, ptr} @api(ptr %frame, i64 14, ptr %context, ptr null, ptr @state_type)
  %error = extractvalue {ptr, ptr} %state, 0
  %found = icmp eq ptr %error, null
  br i1 %found, label %measure, label %lost
lost:
  ret ptr %error
measure:
  %descriptor.at = extractvalue {ptr, ptr} %state, 1
  %descriptor = load %Descriptor, ptr %descriptor.at
  %kernel = extractvalue %Descriptor %descriptor, 0
  %arrays = extractvalue %Descriptor %descriptor, 1
  %stride = extractvalue %Descriptor %descriptor, 2
  %threads = extractvalue %Descriptor %descriptor, 3
  %rings = mul i64 %stride, %threads
  %bytes = add i64 %arrays, %rings
  store %Arena zeroinitializer, ptr %unused
  %needed = icmp ne i64 %bytes, 0
  br i1 %needed, label %allocate, label %run
allocate:
  %taken = call ptr @take_arena(i64 %bytes)
  %refused = icmp eq ptr %taken, null
  br i1 %refused, label %exhausted, label %run
exhausted:
  %failure = call ptr @fail(ptr %frame, ptr @no_memory, i64 8)
  ret ptr %failure
run:
  %arena = phi ptr [%unused, %measure], [%taken, %allocate]
  %memory = call ptr @word(ptr %arena, i64 1)
  %scratch = getelementptr i8, ptr %memory, i64 %arrays
  %inputs.at = getelementptr i64, ptr %frame, i64 7
  %inputs = load i64, ptr %inputs.at
  %outputs.at = getelementptr i64, ptr %frame, i64 12
  %outputs = load i64, ptr %outputs.at
  %count = add i64 %inputs, %outputs
  %buffers = alloca ptr, i64 %count
  %results = getelementptr ptr, ptr %buffers, i64 %inputs
  call void @list_buffers(ptr %frame, i64 7, ptr %buffers)
  call void @list_buffers(ptr %frame, i64 12, ptr %results)
  %sizes = extractvalue %Descriptor %descriptor, 4
  call void @prepare_results(ptr %buffers, i64 %inputs, ptr %sizes)
  %t1 = insertvalue %Team {ptr @parallel, ptr null, ptr null, ptr null, i64 0, i64 0}, ptr %frame, 1
  %t2 = insertvalue %Team %t1, ptr %scratch, 3
  %t3 = insertvalue %Team %t2, i64 %stride, 4
  %t4 = insertvalue %Team %t3, i64 %threads, 5
  store %Team %t4, ptr %team
  call void %kernel(ptr %buffers, ptr %memory, ptr %team)
  store atomic i64 0, ptr %arena release, align 8
  %job = call ptr @word(ptr %team, i64 2)
  %alone = icmp eq ptr %job, null
  br i1 %alone, label %exit, label %dismiss
dismiss:
  %finished = getelementptr %Job, ptr %job, i32 0, i32 3
  store atomic i64 1, ptr %finished monotonic, align 8
  call void @leave(ptr %job)
  br label %exit
exit:
  ret ptr null
}

; ---- Launches from Python. The caller starts threads, which share out the tasks of a kernel ----
; ---- that has one parallel op. On a busy machine a thread may start milliseconds late. So   ----
; ---- the caller waits only for those that have entered, and the launch is then closed.      ----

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
