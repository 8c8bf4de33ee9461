"""A real Kubernetes control plane in network namespaces of its own, with a stand-in for the kubelet."""
