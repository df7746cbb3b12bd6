"""The cache of embeddings on its own: through ToolSearch, each of these rounds would load the model."""

import random

from capgraph.tools.search.vector_cache import VectorCache


def test_damage_to_the_cache_never_gives_a_wrong_vector(home):
    rng = random.Random(1)
    vectors = {str(number): rng.randbytes(24) for number in range(20)}
    writers = [VectorCache("model"), VectorCache("model")]
    for text, vector in vectors.items():
        rng.choice(writers).put(text, vector)
    for writer in writers:
        writer.close()
    path = home / ".cache/capgraph/embeddings/v1/model.log"
    sound = path.read_bytes()
    for _ in range(100):
        at = rng.randrange(len(sound))
        path.write_bytes(sound[:at] + rng.randbytes(2) + sound[at + 2 : -rng.randint(1, 30)])
        cache = VectorCache("model")
        cache.put("after", b"the crash")
        cache.close()
        cache = VectorCache("model")
        kept = {text: vector for text in vectors if (vector := cache.get(text))}
        assert kept.items() <= vectors.items() and len(kept) >= 17
        assert cache.get("after") == b"the crash"
    assert VectorCache("another model").get("1") is None


def test_a_cache_that_cannot_be_written_is_kept_in_memory(home):
    (home / ".cache").write_text("not a folder")
    cache = VectorCache("model")
    cache.put("text", b"vector")
    assert cache.get("text") == b"vector"
