"""A throwaway cluster on loopback: a real control plane, and a stand-in for the node."""
