"""DN-CBM (Rao et al., 2024): an SAE on an image-text model, named by the nearest words."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from mcbm.discovery.sae import Sae


def nearest_words(sae: Sae, words: Sequence[str], texts: Tensor) -> list[str]:
    """Return, for each latent, the word whose embedding is closest to its decoder row."""
    return [words[k] for k in (functional.normalize(sae.decoder) @ texts.T).argmax(1).tolist()]


def numbered(names: Sequence[str]) -> list[str]:
    """Make names unique. The method itself lets many latents share a word."""
    seen: Counter[str] = Counter()
    unique, taken = [], set(names)
    for name in names:
        seen[name] += 1
        while seen[name] > 1 and f"{name} ({seen[name]})" in taken:
            seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return unique
