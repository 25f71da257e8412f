"""The installed package's __init__.py. After `import nanoreel`, `models` and `data` import as in a checkout."""

import sys
from pathlib import Path

# It goes last, so that it hides none of the program's modules.
sys.path.append(str(Path(__file__).resolve().parent))
