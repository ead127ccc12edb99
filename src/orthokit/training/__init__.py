"""The one training loop, the run folder and the loaded classifier.

Nothing is imported here, so that the command line can read ``options`` without waiting for torch.
"""
