"""The ways in which torch records a model."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

RECORDERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
    "make_fx": lambda model, x: make_fx(model)(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


def compile_counting_graphs(function):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True), graphs
