"""What a run has delivered of each token, and what is left for a fork or a later stage to deliver."""
