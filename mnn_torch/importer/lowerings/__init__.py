"""A module per op family. Importing one registers its lowerings."""

from . import constants as constants
from . import convolution as convolution
from . import deconvolution as deconvolution
from . import detection as detection
from . import elementwise as elementwise
from . import generation as generation
from . import image as image
from . import indexing as indexing
from . import matrices as matrices
from . import matrix as matrix
from . import normalization as normalization
from . import padding as padding
from . import patches as patches
from . import pooling as pooling
from . import prelu as prelu
from . import reduction as reduction
from . import regions as regions
from . import resize as resize
from . import scale as scale
from . import selection as selection
from . import shapes as shapes
from . import slicing as slicing
from . import space as space
from . import spectrum as spectrum
from . import transformer as transformer
