#!/usr/bin/env bash
# Checks the runtime and its tracer on a GPU: alone, and under nsys, ncu and compute-sanitizer.
#
#     tests/gpu/runtime.sh [TEST_PROGRAM]
#
# TEST_PROGRAM is what `cargo test -p kernym-runtime --lib --no-run` builds, for a machine that
# has no Rust. NSYS names nsys, if that is not on the PATH.
set -uo pipefail

program=${1:-$(cargo test -p kernym-runtime --lib --no-run 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')}
nsys=${NSYS:-nsys}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
status=0

no_tracer=("$program" --ignored --exact tests::cuda::the_tracer_refuses_to_start_under_a_real_profiler)
diamond=("$program" --ignored --exact tests::streams::a_real_profiler_sees_the_layers)

# check NAME COMMAND...: shows the command's output only if it fails.
check() {
    if "${@:2}" >"$scratch/log" 2>&1; then
        echo "ok      $1"
    else
        echo "FAILED  $1"
        cat "$scratch/log"
        status=1
    fi
}

# gives EXPECTED COMMAND...: the command succeeds, and prints these lines.
gives() {
    local found
    found=$("${@:2}") && diff <(echo "$1" | xargs -n1) <(echo "$found")
}

gpu_tests() {
    "$program" tests::cuda tests::streams 2>&1 | tee "$scratch/tests" && ! grep ^skipped "$scratch/tests"
}

two_gpus() {
    cc -shared -fPIC -o "$scratch/libcuda.so" "$(dirname "$0")/two_gpus.c" -Wl,--no-as-needed \
        "$(ldconfig -p | awk '$1 == "libcuda.so.1" { print $NF; exit }')" &&
        LD_LIBRARY_PATH=$scratch${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
            "$program" --ignored --exact tests::cuda::two_gpus_each_have_their_own_code_and_weights
}

# under_nsys QUERY ARGUMENTS...
under_nsys() {
    "$nsys" profile -t cuda,nvtx -s none --cpuctxsw=none -f true -o "$scratch/nsys" "${@:2}" >&2 &&
        "$nsys" export -t sqlite -f true -o "$scratch/nsys.sqlite" "$scratch/nsys.nsys-rep" >&2 &&
        python3 -c 'import sqlite3, sys
for row in sqlite3.connect(sys.argv[1]).execute(sys.argv[2]): print(*row, sep=":")' \
            "$scratch/nsys.sqlite" "$1"
}

under_ncu() {
    ncu --clock-control none --csv --metrics gpu__time_duration.sum "$@" | tee "$scratch/ncu" >&2 &&
        grep -o '[a-z0-9_]*_compute_[a-z]*' "$scratch/ncu"
}

kernels='select value from CUPTI_ACTIVITY_KIND_KERNEL join StringIds on id = shortName order by start'
depths='select text, (select count(*) from NVTX_EVENTS o where o.start < n.start and o.end > n.end)
        from NVTX_EVENTS n where eventType = 59 and text not like "kernym::%" order by start'
all_three='embed_compute_gather l_0_compute_add l_1_compute_add'

check "the tests that need a GPU" gpu_tests
check "two GPUs" two_gpus
check "nsys's report is complete" gives "$all_three" under_nsys "$kernels" "${no_tracer[@]}"
check "ncu's report is complete" gives "$all_three" under_ncu "${no_tracer[@]}"
check "nsys shows the tree of layers" \
    gives 'stem:0 block:0 block.short:1 block.long:1' under_nsys "$depths" "${diamond[@]}"
check "ncu picks a layer by its range" \
    gives block_long_compute_add under_ncu --nvtx --nvtx-include block.long/ "${diamond[@]}"
FOCUS=block.short check "nsys sees only the focus" \
    gives block_short_compute_add under_nsys "$kernels" -c cudaProfilerApi --capture-range-end=stop "${diamond[@]}"
FOCUS=block.short check "ncu sees only the focus" \
    gives block_short_compute_add under_ncu --profile-from-start off "${diamond[@]}"
for tool in memcheck racecheck; do
    sanitize=(compute-sanitizer --tool "$tool" --error-exitcode 1)
    check "$tool, with the tracer off" "${sanitize[@]}" "${no_tracer[@]}"
    check "$tool, on several streams" \
        "${sanitize[@]}" "$program" --exact tests::streams::branches_give_right_results_on_many_threads
done
exit $status
