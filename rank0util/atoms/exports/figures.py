"""The parts of a report that exports use, checked as they are asked for."""

from rank0util.atoms.readers import ATOMIC_NUMBERS
from rank0util.atoms.report import DatasetStats, EnergyStats, ForceStats, NeighborStats
from rank0util.base.errors import DatasetError
from rank0util.base.text import printable


class Figures:
    """A part that the report lacks is an error. One that needs care adds to `warnings`."""

    def __init__(self, report: DatasetStats, trainer: str) -> None:
        self.report = report
        self.warnings: list[str] = []
        self.keys: list[str] = []
        """For each label in use, the key that it was read from."""
        self._trainer = trainer
        if report.problem_count:
            self.warnings.append(
                f"the data has overlapping atoms or labels that are not finite ({report.problem_count:,} in "
                "all). Such labels are left out of these figures, but the trainer will read them"
            )
        if report._unseen:
            raise self.impossible(report._unseen[0])

    def impossible(self, reason: str) -> DatasetError:
        return DatasetError(f"cannot export for {self._trainer}: {reason}")

    def neighbors(self) -> NeighborStats:
        if len(self.report.neighbors) > 1:
            raise self.impossible("a model has one cutoff, so give --cutoff one value")
        neighbors = self.report.neighbors[0]
        if not neighbors.max_total:
            raise self.impossible(f"no atom has a neighbor within the cutoff of {neighbors.cutoff:g}")
        return neighbors

    def elements(self) -> dict[str, int]:
        """The atomic number of each type that occurs and each element of the type map, in rising order."""
        names = self._present()
        if others := [name for name in names if not ATOMIC_NUMBERS.get(name)]:
            hint = ". Name numbered types with --type-map" if all(map(str.isdigit, others)) else ""
            raise self.impossible(f"it needs chemical elements, which the types {others} are not{hint}")
        names = [name for name in self.report.types if ATOMIC_NUMBERS.get(name)]
        return {name: ATOMIC_NUMBERS[name] for name in sorted(names, key=ATOMIC_NUMBERS.__getitem__)}

    def energy(self) -> EnergyStats:
        if self.report.energy is None:
            raise self.impossible("no frame has an energy. If it has an unusual name, give --energy-key")
        self._warn_of_missing(self.report.energy.missing, "an energy")
        self._warn_of_outliers("energy", "shift")
        self._name_key("energy", self.report.energy)
        return self.report.energy

    def forces(self) -> ForceStats:
        if self.report.forces is None:
            raise self.impossible("no frame has forces. If they have an unusual name, give --forces-key")
        self._warn_of_missing(self.report.forces.missing, "forces")
        self._warn_of_outliers("force", "scale")
        self._name_key("forces", self.report.forces)
        return self.report.forces

    def fitted(self, energy: EnergyStats) -> dict[str, float]:
        """The fitted reference energy of each type that occurs."""
        names = self._present()
        if undetermined := [name for name in energy.undetermined if name in names]:
            self.warnings.append(
                f"the data leaves the reference energies of {', '.join(undetermined)} undetermined (rank "
                f"{energy.rank} for {len(names)} types). They suit its compositions, and no others"
            )
        return {name: energy.reference[name] for name in names}

    def scale(self, rms: float | None, atoms: str = "atom") -> float:
        """A force RMS as the factor on a model's output."""
        if rms is None:
            raise self.impossible(f"no {atoms} has a force")
        if rms == 0:
            self.warnings.append("every force is zero, and a scale of 0 would stop all learning, so it is 1")
        return rms or 1.0

    def _present(self) -> list[str]:
        return [name for name, atoms in self.report.atoms_per_type.items() if atoms]

    def _warn_of_missing(self, frames: int, label: str) -> None:
        if frames:
            self.warnings.append(
                f"frames without {label} ({frames:,} of {self.report.frames:,}) are left out of that "
                "label's figures. The trainer's own pass may count them as zero, or refuse them"
            )

    def _warn_of_outliers(self, kind: str, figure: str) -> None:
        if worst := next((item for item in self.report.outliers if item.kind == kind), None):
            place = f"frame {worst.frame}" + (f" of {printable(worst.file)}" if worst.file else "")
            self.warnings.append(
                f"{kind} outliers count towards the {figure}, and one can move it far. The worst is {place}: "
                f"{worst.message}. To leave them out, run stats with --clean-frames FILE, then with "
                "--frames FILE, and train on those frames"
            )

    def _name_key(self, label: str, stats: EnergyStats | ForceStats) -> None:
        if stats.key:
            self.keys.append(f"{label} from the key {stats.key}")
        if stats.rival_keys:
            self.warnings.append(
                f"the data also has {', '.join(stats.rival_keys)}. If you train on one of those as the "
                f"{label}, export again with --{label}-key"
            )
