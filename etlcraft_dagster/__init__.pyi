from .config import load_project as load_project
from .conformance import conform as conform
from .errors import EtlcraftError as EtlcraftError
from .orchestration import build_definitions as build_definitions
