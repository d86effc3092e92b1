"""Types of the parameters that several public functions and commands share."""

from typing import Literal

ClusteringMethod = Literal["dbscan", "hdbscan"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
LensMethod = Literal["jacobian", "logit"]
MetricName = Literal["digits", "prob", "logit-diff", "margin", "kl"]
ReadLocation = Literal["output", "input"]
TransformedSpace = Literal["standardized", "cosine", "whitened"]
VectorSpace = Literal["raw", TransformedSpace]
FullSpace = Literal[VectorSpace, "codes"]
Projection = Literal["pca", "umap"]
Space = Literal[FullSpace, Projection]
