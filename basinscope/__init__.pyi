# The public API. lazy_loader reads this file at run time, and imports each name on first use.

from .analysis.atlas import sae_atlas as sae_atlas
from .analysis.basins import analyze_basins as analyze_basins
from .analysis.centroids import analyze_centroids as analyze_centroids
from .analysis.clusters import analyze_clusters as analyze_clusters
from .analysis.compare import analyze_compare as analyze_compare
from .analysis.cosines import analyze_cosines as analyze_cosines
from .analysis.detours import analyze_detours as analyze_detours
from .analysis.direction import analyze_direction as analyze_direction
from .analysis.graph import neighbour_graph as neighbour_graph
from .analysis.layer_scan import analyze_layers as analyze_layers
from .analysis.local import analyze_local as analyze_local
from .analysis.project import analyze_project as analyze_project
from .analysis.trajectories import analyze_trajectories as analyze_trajectories
from .analysis.voids import analyze_voids as analyze_voids
from .capture.residuals import capture_prompts as capture_prompts
from .commands.batch import run_batch as run_batch
from .core.cluster import on_cluster as on_cluster
from .core.errors import BasinscopeError as BasinscopeError
from .core.errors import DamagedStoreError as DamagedStoreError
from .core.errors import InputError as InputError
from .core.result import Result as Result
from .injection.ablate import inject_ablate as inject_ablate
from .injection.interpolation.boundary import inject_boundary as inject_boundary
from .injection.interpolation.boundary_features import inject_alignment as inject_alignment
from .injection.interpolation.boundary_features import inject_walls as inject_walls
from .injection.interpolation.drift import inject_drift as inject_drift
from .injection.interpolation.interpolate import inject_interpolate as inject_interpolate
from .injection.steering.components import inject_components as inject_components
from .injection.steering.components import inject_heads as inject_heads
from .injection.steering.controls import inject_controls as inject_controls
from .injection.steering.cross import inject_cross as inject_cross
from .injection.steering.damp import inject_damp as inject_damp
from .injection.steering.dominance import inject_dominance as inject_dominance
from .injection.steering.generate import inject_generate as inject_generate
from .injection.steering.swap import inject_swap as inject_swap
from .injection.steering.sweep import inject_sweep as inject_sweep
from .injection.steering.temperature import inject_temperature as inject_temperature
from .injection.steering.threshold import inject_threshold as inject_threshold
from .model import load_model as load_model
from .report.page import write_report as write_report
from .sae.encoding import sae_encode as sae_encode
from .sae.training import sae_train as sae_train
from .store.opening import open as open
from .store.operations.direction_exchange import direction_export as direction_export
from .store.operations.direction_exchange import direction_import as direction_import
from .store.operations.importing import import_vectors as import_vectors
from .store.operations.info import info as info
from .store.operations.packing import pack as pack
from .store.operations.verification import verify as verify
from .store.store import Store as Store
from .studies.basins.study import study_basins as study_basins
from .studies.demo import demo as demo
from .studies.fold.study import study_fold as study_fold

__all__: list[str]
__version__: str
