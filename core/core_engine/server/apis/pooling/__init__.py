"""/v1/embeddings, /classify, /score and /v1/rerank"""
