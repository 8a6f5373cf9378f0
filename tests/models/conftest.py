import gguf
import numpy as np
import pytest


@pytest.fixture
def split_model(tmp_path):
    (tmp_path / "parts").mkdir()
    writer = gguf.GGUFWriter(tmp_path / "parts/m.gguf", "llama", split_max_tensors=1)
    writer.add_embedding_length(576)
    writer.add_head_count(9)
    writer.add_tensor("a", np.zeros((4, 32), np.float16))
    writer.add_tensor("b", np.zeros((4, 144), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted((tmp_path / "parts").iterdir())
