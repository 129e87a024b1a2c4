"""The files that outlive a job: run records, journals, history and job logs."""
