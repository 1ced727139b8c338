"""A plain count for each token of some corpora, kept as batches arrive."""

import numpy as np

from tokenfeed.shards.arrays import starts_of


class Counts:
    """`times[name]` has a number for each token of that corpus. `names` gives each source's corpus."""

    def __init__(self, corpora):
        self.ids = {name: np.concatenate(list(corpus)) for name, corpus in corpora.items()}
        self.starts = {name: starts_of([len(ids) for ids in corpus]) for name, corpus in corpora.items()}
        self.times = {name: np.zeros(len(ids), np.int32) for name, ids in self.ids.items()}

    def of_documents(self, name, documents):
        """For each token of a corpus, whether it is in one of the documents."""
        chosen = np.zeros(len(self.starts[name]) - 1, bool)
        chosen[list(documents)] = True
        return np.repeat(chosen, np.diff(self.starts[name]))

    def add(self, batch, names):
        """Count a batch, check its ids, and return the source and tokens of each piece."""
        found, ids = [], batch["input_ids"].numpy()
        for row, column, source, document, offset, length in batch.pieces.tolist():
            name = names[source]
            first = self.starts[name][document] + offset
            tokens = slice(first, first + length)
            assert np.array_equal(ids[row, column : column + length], self.ids[name][tokens])
            self.times[name][tokens] += 1
            found.append((source, tokens))
        return found
