"""Checks and times this machine's GPUs within a time limit: python -m tools.gpu_report --minutes 9 --out DIR

The main process imports only the standard library, so that no driver or package can take it down. It hands steps to
worker processes, which run the functions in `jobs/`.

| Module | Job |
|---|---|
| `agenda` | the order of the stages, and the time that each gets |
| `stages` | the steps of each stage |
| `pool`, `worker` | run steps in child processes, with deadlines |
| `report`, `tables` | report.json, report.md and the summary |
"""
