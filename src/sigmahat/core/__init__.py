"""What every method shares: data, likelihoods, networks, predictions and storage."""
