"""Python imports this at its start. It installs the simulator if and when torch is imported."""

import importlib.machinery
import sys


class AroundTorch(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        from tests.simulated_gpu import native

        native.install()
        super().exec_module(module)
        from tests.simulated_gpu import face

        face.install()

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec


sys.meta_path.insert(0, AroundTorch)
