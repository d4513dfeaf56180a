"""Stands in for cluster DNS in a local pod's Python processes."""

import json
import os
import socket
from pathlib import Path
from typing import Any

_system = socket.getaddrinfo


def _getaddrinfo(host: Any, *arguments: Any, **options: Any) -> Any:
    if not isinstance(host, str) or not host.endswith(".svc"):
        return _system(host, *arguments, **options)
    if addresses := json.loads(Path(os.environ["LOCAL_CLUSTER_HOSTS"]).read_text()).get(host):
        return [entry for address in addresses for entry in _system(address, *arguments, **options)]
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


socket.getaddrinfo = _getaddrinfo
