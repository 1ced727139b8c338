"""The build, which tokenizes inputs into a corpus. Start at `builder`, which calls the rest in this order.

`comparing` says whether the corpus holds the inputs already. `jobs` divides them into jobs, and `running`
gives those to `workers`. There `tasks` turns them into shards, and `journal` records each finished task.
`finishing` adds the tasks up, and `destination` publishes the result.
"""
