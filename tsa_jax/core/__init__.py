"""The records, the inner loop, the losses and the settings, on which everything else is built."""
