"""A module per op family. Importing one registers its lowerings."""

from . import constants as constants
from . import elementwise as elementwise
from . import resize as resize
from . import scale as scale
from . import shapes as shapes
from . import slicing as slicing
from . import space as space
