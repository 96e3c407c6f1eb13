"""Every private part of Flower that a deployment uses, so that an upgrade changes one folder."""

from .client import Refused as Refused
from .client import Unreachable as Unreachable
from .client import is_outage as is_outage
from .control import Control as Control
from .control import RunStatus as RunStatus
from .control import build_bundle as build_bundle
from .fleet import Fleet as Fleet
from .fleet import Task as Task
