"""The settings of the model: `[model]` and `[chips]`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
)

from .fields import BandNames, CaseInsensitive, Section, coerce_string_list

PixelKind = Literal["auto", "rf", "cart", "svm", "boosting", "lda"]


ChipKind = Literal[
    "hog-rf", "hog-svm", "cnn", "vgg-small", "vgg-small-tuned", "vgg16", "vgg19", "embed-rf", "embed-svm",
    "glcm-svm", "mobilenet", "hybrid", "best",
]  # fmt: skip


PIXEL_KINDS, CHIP_KINDS = get_args(PixelKind), get_args(ChipKind)


class ChipTrainingSettings(Section):
    """Overrides of a chip model's recipe."""

    image_size: int | None = Field(None, ge=16, le=1024)
    epochs: int | None = Field(None, ge=1, le=10_000)
    batch_size: int | None = Field(None, ge=2, le=4096)
    learning_rate: float | None = Field(None, gt=0, le=1)
    dropout: float | None = Field(None, ge=0, lt=1)
    augment: Annotated[Literal["none", "turns", "affine"], CaseInsensitive] | None = None
    views: int | None = Field(None, ge=1, le=100)
    fine_tune: bool | None = None
    backbone: Annotated[Literal["vgg16", "vgg19", "mobilenet", "dinov2"], CaseInsensitive] | None = None
    weights: Annotated[str | None, BeforeValidator(lambda value: value and str(value))] = None
    kernel: Annotated[Literal["rbf", "linear"], CaseInsensitive] | None = None
    cost: float | None = Field(None, gt=0)
    filter: Annotated[Literal["none", "median", "unsharp", "gaussian"], CaseInsensitive] | None = None
    texture_share: float | None = Field(None, gt=0, lt=1)


class ModelSettings(ChipTrainingSettings):
    kind: Annotated[Literal[PixelKind, ChipKind], CaseInsensitive] = "auto"
    trees: int = Field(
        default_factory=lambda settings: 300 if settings.get("kind") in CHIP_KINDS else 100, ge=1, le=5000
    )
    features: (
        Annotated[
            list[Annotated[Literal["indices", "context", "temporal"], CaseInsensitive]],
            BeforeValidator(coerce_string_list),
        ]
        | None
    ) = None
    majority: Literal[1, 3, 5, 7, 9] = 1
    min_mapping_unit: float = Field(0, ge=0)
    estimator: Any = Field(None, exclude=True)  # from Python only

    @field_validator("estimator")
    @classmethod
    def _validate_estimator(cls, estimator: Any) -> Any:
        if estimator is None:
            return None
        from sklearn.base import BaseEstimator, is_classifier

        if not (isinstance(estimator, BaseEstimator) and is_classifier(estimator)):
            raise ValueError("give an instance of a scikit-learn classifier, from Python")
        return estimator

    @property
    def model_name(self) -> str:
        """`kind`, or "estimator" if `estimator` replaces it."""
        return self.kind if self.estimator is None else "estimator"

    @property
    def feature_kinds(self) -> tuple[str, ...]:
        """The derived features to add to the bands: by default all for kind `auto`, and none for other kinds."""
        default = ["indices", "context"] if self.model_name == "auto" else []
        kinds = default if self.features is None or self.is_chip_model else self.features
        return tuple(sorted(set(kinds) - {"temporal"}, reverse=True))

    @property
    def uses_temporal(self) -> bool:
        """Whether the model takes the layer of temporal features, if the dates allow one."""
        is_selected = self.model_name == "auto" if self.features is None else "temporal" in self.features
        return is_selected and not self.is_chip_model

    @property
    def is_chip_model(self) -> bool:
        return self.model_name in CHIP_KINDS


class ChipSettings(Section):
    size: int = Field(32, ge=16, le=256)
    stride: int | None = Field(None, ge=1, le=256)
    bands: BandNames | None = None
    white: float | None = Field(None, gt=0)
