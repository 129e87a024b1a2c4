# job.sh NAME FAILS OUTPUT WORDS INPUT...: the command of every job. FAILS is never, once or always.
#
# The output tells which run of the job made it, and from what. $STORY/events tells what ran.
name=$1 fails=$2 output=$3 words=$4
shift 4
ends=$(grep -cE "^(succeeded|failed) $name " "$STORY/events")
inputs=$(cat /dev/null "$@") || exit
result="$words tool=$(cat "tools/${name%.*}") inputs=$(echo "$inputs" | cksum)"

note() { echo "$1 $name ${SLURM_JOB_ID:-local} $result" >>"$STORY/events"; }
# The gate holds the number of times that the job may end.
gate_is_open() { [ "$ends" -lt "$(cat "$STORY/gates/$name")" ]; }

if [ -e "$STORY/local" ] && ! gate_is_open; then
    note stopped
    exit 1
fi
echo "run $ends:" >>"$output"
note began
until gate_is_open; do sleep 0.3; done
if [ "$fails" = always ] || [ "$fails.$((ends % 2))" = once.0 ]; then
    note failed
    exit 1
fi
echo "$result" >>"$output"
note succeeded
