"""Settings, users' kernels, manifests and communicators: the native module in Python's terms."""
