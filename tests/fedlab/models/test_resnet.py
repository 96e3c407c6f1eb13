import pytest
import torch
import torch.nn.functional as F

from fedlab.models.resnet import ResNet


@pytest.mark.parametrize(
    ("stem", "classes", "count"), [("imagenet", 1000, 11_689_512), ("small", 10, 11_173_962)]
)
def test_the_default_has_the_size_of_resnet_18(stem, classes, count):
    with torch.device("meta"):
        module = ResNet(stem=stem).build((3, 32, 32), classes)
    assert sum(tensor.numel() for tensor in module.parameters()) == count
    assert not [*module.buffers()]


def test_it_computes_the_papers_blocks():
    module, images = ResNet(width=4, blocks=[1, 2, 0]).build((3, 8, 8), 5), torch.randn(2, 3, 8, 8)
    w = {name: tensor.normal_() for name, tensor in module.state_dict().items()}

    def layer(x, conv, norm, stride=1):
        x = F.conv2d(x, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[-1] // 2)
        return F.group_norm(x, 2, w[f"{norm}.weight"], w[f"{norm}.bias"])

    x = layer(images, "conv1", "bn1").relu()
    for at, stride in (("layer1.0", 1), ("layer2.0", 2), ("layer2.1", 1)):
        y = layer(layer(x, f"{at}.conv1", f"{at}.bn1", stride).relu(), f"{at}.conv2", f"{at}.bn2")
        x = (
            y + (x if stride == 1 else layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2))
        ).relu()
    x = layer(x, "layer3.0.downsample.0", "layer3.0.downsample.1", 2).relu()
    torch.testing.assert_close(
        module(images), F.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])
    )
