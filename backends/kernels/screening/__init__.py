"""The kernels of `screen_logits`. `launcher.py` lists them in order."""
