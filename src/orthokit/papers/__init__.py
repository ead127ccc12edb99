"""The three papers' experiments, each with a fair control.

Nothing is imported here, so that the command line can list them without waiting for torch.
"""
