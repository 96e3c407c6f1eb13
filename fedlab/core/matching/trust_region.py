"""`TrustRegion` is also `fedlab.core.TrustRegion`."""

from ..trust_region import Loss as Loss
from ..trust_region import TrustRegion as TrustRegion
