; Writes a row in whole cache lines that bypass the cache. Within a series of rows that lie end to
; end, a row's last partial line waits in the 64 bytes before %from for the next row to fill it.
define internal void @stream(ptr %to, ptr %from, i64 %size, i1 %first, i1 %last) noinline #0 {
entry:
  %address = ptrtoint ptr %to to i64
  %behind = and i64 %address, 63
  %back = sub i64 0, %behind
  br i1 %first, label %head, label %lines
head:
  %ahead = and i64 %back, 63
  %leading = call i64 @llvm.umin(i64 %ahead, i64 %size)
  call void @llvm.memcpy(ptr %to, ptr %from, i64 %leading, i1 false)
  br label %lines
lines:
  %at = phi i64 [%back, %entry], [%leading, %head], [%next, %line]
  %next = add i64 %at, 64
  %target = getelementptr i8, ptr %to, i64 %at
  %source = getelementptr i8, ptr %from, i64 %at
  %whole = icmp sle i64 %next, %size
  br i1 %whole, label %line, label %rest
line:
  %data = load <16 x float>, ptr %source, align 1
  store <16 x float> %data, ptr %target, align 64, !nontemporal !{i32 1}
  br label %lines
rest:
  br i1 %last, label %tail, label %keep
tail:
  %trailing = sub i64 %size, %at
  call void @llvm.memcpy(ptr %target, ptr %source, i64 %trailing, i1 false)
  ret void
keep:
  %waiting = getelementptr i8, ptr %from, i64 -64
  %ending = getelementptr i8, ptr %waiting, i64 %size
  %kept = load <16 x float>, ptr %ending, align 1
  store <16 x float> %kept, ptr %waiting, align 1
  ret void
}
