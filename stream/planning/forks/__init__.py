"""What a run has delivered of each token, and what is left for a fork or a later stage to deliver.

`Progress` works out what one stage delivered before a position. `History` adds that up over the whole run,
into a count for each token, which `Seen` holds. `Remains` then cuts pieces from the least seen tokens.
"""
