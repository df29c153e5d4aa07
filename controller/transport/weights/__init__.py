"""How does a sharded model reach readers that shard it differently?

- `geometry.py`: which elements of a tensor a rank holds, and where two such boxes meet.
- `writer.py`: a rank stores its shards in *chunks* of bounded size, and lists them in a manifest.
- `index.py`: the driver checks the ranks' manifests, and joins them into one index.
- `targets.py`: a reader checks that its own tensors can take the stored ones.
- `reader.py`: a reader copies what it needs from one chunk after another.
"""
