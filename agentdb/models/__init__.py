"""Embedders and rerankers. Import from the modules: some of them load onnxruntime."""
