from .database.reader import read_database as read_database
from .discovery.finder import SourceFile as SourceFile
from .discovery.finder import find_files as find_files
from .reader import apply_declared_types as apply_declared_types
from .reader import read_file as read_file
from .reader import read_file_schema as read_file_schema
from .reader import read_local_file as read_local_file
