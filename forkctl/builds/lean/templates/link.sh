# usage: link.sh NM LINK-COMMAND...
# Adds a linker script that defines each kernel launcher which the objects use and none of them holds.
set -e
nm=$1
shift
for argument in "$@"; do
    case $argument in *.o) "$nm" --undefined-only --format=posix "$argument" ;; esac
done |
    sed -n -E 's/^(_Z[0-9]+(mul_mat_q_case|mul_mat_f_cuda|ggml_cuda_flash_attn_ext_[a-z0-9_]+_case)I[^ ]*) .*/PROVIDE_HIDDEN(\1 = ggml_cuda_lean_abort);/p' |
    sort -u >lean-missing.ld
exec "$@" lean-missing.ld
