"""Give the smallest model of each family a code head: swap, check the output, backward, reload."""

import io
import sys

import timm
import torch
import torchvision

import orthokit as ok
from orthokit.heads import scores_of

TORCHVISION = """
alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t
mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d
shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32 wide_resnet50_2
"""
TIMM = """
cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 convnext_atto crossvit_tiny_240
cs3darknet_focus_s davit_tiny deit_tiny_distilled_patch16_224 densenet121 dla46_c dpn68 edgenext_xx_small
efficientformer_l1 efficientformerv2_s0 efficientvit_b0 efficientvit_m0 eva02_tiny_patch14_224 fastvit_t8
focalnet_tiny_srf gcvit_xxtiny ghostnet_050 hardcorenas_a hgnetv2_b0 hiera_tiny_224 hrnet_w18_small
inception_next_atto legacy_seresnet18 levit_128s mambaout_femto maxvit_pico_rw_256 mobilenetv3_small_050
mobileone_s0 mobilevit_xxs nest_tiny nf_regnet_b0 pit_ti_distilled_224 poolformer_s12 pvt_v2_b0 regnetx_002
repghostnet_050 repvit_m0_9 resmlp_12_224 resnest14d resnet10t resnetv2_18 rexnet_100 selecsls42 skresnet18
starnet_s050 swin_tiny_patch4_window7_224 tiny_vit_5m_224 tinynet_e twins_svt_small visformer_tiny
vit_tiny_patch16_224 ese_vovnet19b_slim_dw xcit_nano_12_p16_224
"""
CLASSES = 7


def check(model, side):
    ok.attach_code_head(model, CLASSES)
    images, outputs = torch.randn(2, 3, side, side), []
    heads = [module for module in model.modules() if isinstance(module, ok.CodeHead)]
    for head in heads:
        head.register_forward_hook(lambda _, __, output: outputs.append(output))
    output = model.train()(images)
    ok.CodeLoss(model)(output, torch.tensor([0, CLASSES - 1])).backward()
    assert all(head.projection.weight.grad.any() for head in heads)
    assert len(scores_of(output)) in (1, len(heads))
    outputs.clear()
    with torch.no_grad():
        scores = model.eval()(images)
        torch.testing.assert_close(scores, torch.stack(outputs).mean(0).view(2, CLASSES))
    return len(heads), images, scores


def main():
    def from_torchvision(name):
        old = name in ("googlenet", "inception_v3")
        return torchvision.models.get_model(name, **{"init_weights": False} if old else {})

    cases = [(from_torchvision, name) for name in TORCHVISION.split()]
    cases += [(timm.create_model, name) for name in TIMM.split()]
    cases = [case for case in cases if not sys.argv[1:] or case[1] in sys.argv[1:]]
    failed = 0
    for create, name in cases:
        try:
            model = create(name)
            size = getattr(model, "pretrained_cfg", {}).get(
                "input_size", [299 if name == "inception_v3" else 224]
            )
            heads, images, scores = check(model, size[-1])
            fresh = ok.attach_code_head(create(name), CLASSES, seed=1).eval()
            torch.save(model.state_dict(), file := io.BytesIO())
            fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            with torch.no_grad():
                torch.testing.assert_close(fresh(images), scores)
            print(f"{name}: {heads} swapped", flush=True)
        except Exception as error:
            failed += 1
            print(f"{name}: FAILED, {error!r}", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
