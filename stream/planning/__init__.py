"""Works out the order of batches from the lengths of documents. It reads indexes, and never a token.

From the top down, a `Timeline` is a list of periods, one for the run's start and one for each fork. A
`Period` holds settings. Its `StagePlanner` turns them into stages, and a `GlobalSequence` lays those end to
end. A `Stage` has a `Plan`, which says how much each buffer yields. docs/concepts.md explains the idea.
"""
