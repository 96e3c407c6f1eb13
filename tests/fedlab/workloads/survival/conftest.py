from regressions import fit as fit
from regressions import no_figures as no_figures
