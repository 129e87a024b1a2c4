#!/bin/sh
# A task prolog. srun puts these variables back into every step of an array task.
# An array that the rule submits itself has a task id, and keeps them.
[ "$SLURM_ARRAY_TASK_ID" ] || printf 'unset SLURM_ARRAY_TASK_%s\n' COUNT MIN MAX STEP
