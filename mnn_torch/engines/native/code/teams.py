"""The functions by which a call reaches every thread, and threads wait for each other.

They share a frame of 64-bit words: a counter for the barrier, in a cache line of its own, then the doubt,
then the call's addresses.
"""

from .target import Target

DOUBT, ADDRESSES = 8, 16
_SPINS = 2000  # Then the thread that is missing has probably lost its core.


def barrier(target: Target) -> str:
    x86 = target.triple.startswith("x86")
    relax = "@llvm.x86.sse2.pause()" if x86 else "@llvm.aarch64.hint(i32 1)"
    return f"""
declare void {relax.replace(" 1)", ")")}
declare i32 @sched_yield()
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
declare void @GOMP_parallel(ptr, ptr, i32, i32)
define internal void @barrier(ptr %frame, i64 %threads) noinline nounwind {{
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %done, label %arrive
arrive:
  %before = atomicrmw add ptr %frame, i64 1 acq_rel
  %early = urem i64 %before, %threads
  %start = sub i64 %before, %early
  %goal = add i64 %start, %threads
  br label %look
look:
  %spins = phi i64 [0, %arrive], [%more, %wait], [0, %rest]
  %count = load atomic i64, ptr %frame acquire, align 8
  %all = icmp uge i64 %count, %goal
  br i1 %all, label %done, label %wait
wait:
  call void {relax}
  %more = add i64 %spins, 1
  %long = icmp ugt i64 %more, {_SPINS}
  br i1 %long, label %rest, label %look
rest:
  call i32 @sched_yield()
  br label %look
done:
  ret void
}}"""


def entry(name: str, addresses: int, team: bool) -> str:
    """The function ``name(threads, *addresses)``, which runs ``name.work`` and returns the doubt."""
    stores = "".join(
        f"  %word{i} = getelementptr i64, ptr %frame, i64 {ADDRESSES + i}\n"
        f"  store ptr %address{i}, ptr %word{i}\n"
        for i in range(addresses)
    )
    start = f"""
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %team, label %alone
team:
  %count = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @{name}.member, ptr %frame, i32 %count, i32 0)
  br label %done"""
    member = f"""
define internal void @{name}.member(ptr %frame) nounwind {{
  %number = call i32 @omp_get_thread_num()
  %count = call i32 @omp_get_num_threads()
  %thread = zext i32 %number to i64
  %threads = zext i32 %count to i64
  call void @{name}.work(ptr %frame, i64 %thread, i64 %threads)
  ret void
}}"""
    return f"""{member * team}
define i32 @{name}(i64 %threads{"".join(f", ptr %address{i}" for i in range(addresses))}) nounwind {{
  %frame = alloca [{ADDRESSES + addresses} x i64], align 64
  %doubt = getelementptr i64, ptr %frame, i64 {DOUBT}
  store i64 0, ptr %frame
  store i32 0, ptr %doubt
{stores}{start if team else "  br label %alone"}
alone:
  call void @{name}.work(ptr %frame, i64 0, i64 1)
  br label %done
done:
  %result = load i32, ptr %doubt
  ret i32 %result
}}"""
