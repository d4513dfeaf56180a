"""Processes: the ranks, the orchestrator's host, the watchdog, and what a pod is told."""
