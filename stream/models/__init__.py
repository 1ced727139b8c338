"""Whether a stream's batches fit a model.

Start at check.py, which is `TokenStream.check`. guard.py runs it unasked on the models that get a stream's
first batches. training.py has the checks that a trainer's adapter adds.
"""
