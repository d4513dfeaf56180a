"""A real node for `make test-node`: a kubelet and containerd in an emulated QEMU guest, so the host is not changed."""
