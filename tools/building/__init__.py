"""The build.

`jobs` divides the inputs into jobs, `tasks` cuts a job into tasks and turns each into shards, `running` gives
them to workers, `journal` records the finished ones, and `finishing` makes a corpus. `builder` calls each.
"""
