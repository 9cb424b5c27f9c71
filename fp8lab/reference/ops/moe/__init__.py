"""A mixture-of-experts layer: two grouped matmuls with a gated activation between them."""
