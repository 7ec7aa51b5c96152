"""The contenders for one second-order MAML step on low-rank adapters."""
