//! Binds a function to `vfio-pci`, and unbinds it. The steps are planned first, so that they can be shown or rejected
//! before anything changes.

use std::path::PathBuf;
use std::process::Command;
use std::{fmt, fs, io};

use lanai_hal::shell::quote_word;
use rustix::process::geteuid;

use super::sysfs::read_line;
use super::{Function, HostSetupError, HostUsage, PciAddress, VFIO_DRIVER};

/// The modules to load. Not every `modprobe` loads the second as a dependency of the first.
const MODULES: [&str; 2] = [VFIO_DRIVER, "vfio_iommu_type1"];

/// The reason that a function was not bound or unbound.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    /// The host's configuration does not allow it.
    #[error(transparent)]
    Host(#[from] HostSetupError),
    /// The host is using the function.
    #[error("{address} {usage}; pass --force to bind it anyway")]
    InUse {
        /// The function.
        address: PciAddress,
        /// The use that binding would end.
        usage: HostUsage,
    },
    /// The function could not be inspected.
    #[error("cannot inspect {0}: {1}")]
    Inspect(PciAddress, io::Error),
    /// A step failed. The earlier steps have been undone where possible.
    #[error("`{step}` failed: {cause}{}", if geteuid().is_root() { "" } else { "; run this as root" })]
    Failed {
        /// The step.
        step: BindStep,
        /// The error that the step returned.
        cause: io::Error,
    },
}

/// One change to the host. It displays as the shell command that would make it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BindStep {
    /// Loads `vfio-pci`.
    LoadDriver,
    /// Writes a line to a file in sysfs.
    Write(PathBuf, String),
    /// Saves the previous driver or interface names in a file, for unbinding.
    SaveState(PathBuf, String),
    /// Removes a file that [`BindStep::SaveState`] wrote.
    RemoveState(PathBuf),
    /// Changes the owner of an IOMMU group's device file to a user.
    Chown(PathBuf, String),
    /// As [`BindStep::Chown`], for the group that binding the function creates.
    ChownNewGroup(Function, String),
}

impl BindStep {
    fn run(&self) -> io::Result<()> {
        match self {
            BindStep::LoadDriver => run_program(Command::new("modprobe").arg("-a").args(MODULES)),
            BindStep::Write(path, line) => fs::write(path, format!("{line}\n")),
            BindStep::SaveState(path, text) => {
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(path, format!("{text}\n"))
            }
            BindStep::RemoveState(path) => fs::remove_file(path),
            BindStep::Chown(path, user) => run_program(Command::new("chown").arg("--").arg(user).arg(path)),
            BindStep::ChownNewGroup(function, user) => {
                let group = function.iommu_group().map_err(io::Error::other)?;
                BindStep::Chown(function.host.group_file(group), user.clone()).run()
            }
        }
    }
}

fn run_program(command: &mut Command) -> io::Result<()> {
    let output = command.output()?;
    let to_error = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned());
    output.status.success().then_some(()).ok_or_else(to_error)
}

impl fmt::Display for BindStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            BindStep::LoadDriver => write!(f, "modprobe -a {}", MODULES.join(" ")),
            BindStep::SaveState(path, text) => {
                let directory = path.parent().unwrap_or(path).display();
                write!(f, "mkdir -p {directory} && echo {} > {}", quote_word(text), path.display())
            }
            BindStep::Write(path, line) => {
                write!(f, "echo '{line}' > {}", path.display())
            }
            BindStep::RemoveState(path) => write!(f, "rm {}", path.display()),
            BindStep::Chown(path, user) => write!(f, "chown -- {} {}", quote_word(user), path.display()),
            BindStep::ChownNewGroup(function, user) => write!(
                f,
                "chown -- {} {}/$(basename $(readlink {}))",
                quote_word(user),
                function.host.path("dev/vfio").display(),
                function.path().join("iommu_group").display()
            ),
        }
    }
}

/// The options of [`Function::plan_bind`].
#[derive(Clone, Debug, Default)]
pub struct BindOptions {
    /// Whether to bind the function even if the host appears to be using it.
    pub force: bool,
    /// The user who becomes the owner of the group's device file, and can then open the function without root.
    pub user: Option<String>,
}

/// The changes that binding or unbinding one function needs.
#[derive(Clone, Debug, Default)]
pub struct BindPlan {
    /// Each step, with the step that undoes it.
    steps: Vec<(BindStep, Option<BindStep>)>,
    /// The function, if only binding it can show whether an IOMMU translates for it.
    function_without_group: Option<Function>,
}

impl BindPlan {
    /// Returns the steps in order. There are none if the function is already in the requested state.
    pub fn steps(&self) -> impl Iterator<Item = &BindStep> {
        self.steps.iter().map(|(step, _)| step)
    }

    /// Executes the steps.
    ///
    /// # Errors
    /// If a step fails, after the preceding ones have been undone.
    pub fn run(&self) -> Result<(), BindError> {
        for (index, (step, _)) in self.steps.iter().enumerate() {
            let Err(cause) = step.run() else { continue };
            for undo in self.steps[..index].iter().rev().filter_map(|(_, undo)| undo.as_ref()) {
                if let Err(error) = undo.run() {
                    log::warn!("the rollback step `{undo}` failed: {error}");
                }
            }
            // `vfio-pci` rejects a function that has no group with EINVAL.
            if let (Some(function), io::ErrorKind::InvalidInput) =
                (&self.function_without_group, cause.kind())
            {
                function.iommu_group()?;
            }
            return Err(BindError::Failed { step: step.clone(), cause });
        }
        Ok(())
    }
}

impl Function {
    /// Plans the binding to `vfio-pci`.
    ///
    /// # Errors
    /// If the function is a bridge or has no IOMMU, a process has one of its virtual functions open, or the host is
    /// using it and `options.force` is not set.
    pub fn plan_bind(&self, options: &BindOptions) -> Result<BindPlan, BindError> {
        let group = self.find_expected_group()?;
        let mut steps = Vec::new();
        if !self.host.has_vfio_driver() || !self.host.has_vfio_iommu_driver() {
            steps.push((BindStep::LoadDriver, None));
        }
        if !self.is_bound() {
            self.check_bindable(options.force)?;
            let previous_driver = self.driver();
            for (path, text) in [
                (self.saved_driver_file(), previous_driver.clone().unwrap_or_default()),
                (self.interfaces_file(), self.interfaces().join(" ")),
            ] {
                steps.push((BindStep::SaveState(path.clone(), text), Some(BindStep::RemoveState(path))));
            }
            // `vfio-pci` rejects a physical function with enabled virtual functions, and not every driver disables
            // them.
            let set_vf_count =
                |count: usize| BindStep::Write(self.path().join("sriov_numvfs"), count.to_string());
            let vf_count = self.virtual_functions().len();
            if vf_count > 0 && previous_driver.is_some() {
                steps.push((set_vf_count(0), Some(set_vf_count(vf_count))));
            }
            steps.extend(
                previous_driver
                    .map(|name| (self.driver_step(&name, "unbind"), Some(self.driver_step(&name, "bind")))),
            );
            steps.push((self.override_step(VFIO_DRIVER), Some(self.override_step(""))));
            steps
                .push((self.driver_step(VFIO_DRIVER, "bind"), Some(self.driver_step(VFIO_DRIVER, "unbind"))));
        }
        let chown_group = |user| match group {
            Some(group) => BindStep::Chown(self.host.group_file(group), user),
            None => BindStep::ChownNewGroup(self.clone(), user),
        };
        steps.extend(options.user.clone().map(|user| (chown_group(user), None)));
        Ok(BindPlan { steps, function_without_group: group.is_none().then(|| self.clone()) })
    }

    /// Plans the return to the previous driver. If another program bound the function, or that driver has been
    /// unloaded, the kernel selects one.
    ///
    /// # Errors
    /// If a process has the function's IOMMU group open, or it has no group.
    pub fn plan_unbind(&self) -> Result<BindPlan, BindError> {
        if !self.is_bound() {
            return Ok(BindPlan::default());
        }
        self.check_not_open()?;
        let mut steps = vec![
            (self.driver_step(VFIO_DRIVER, "unbind"), Some(self.driver_step(VFIO_DRIVER, "bind"))),
            (self.override_step(""), Some(self.override_step(VFIO_DRIVER))),
        ];
        let previous_driver = read_line(&self.saved_driver_file());
        let restore = match previous_driver.as_deref() {
            Some("") => None,
            Some(name) if self.driver_directory(name).exists() => Some(self.driver_step(name, "bind")),
            _ => {
                Some(BindStep::Write(self.host.path("sys/bus/pci/drivers_probe"), self.address().to_string()))
            }
        };
        let remove_steps = [self.saved_driver_file(), self.interfaces_file()]
            .into_iter()
            .filter(|path| path.exists())
            .map(BindStep::RemoveState);
        steps.extend(restore.into_iter().chain(remove_steps).map(|step| (step, None)));
        Ok(BindPlan { steps, function_without_group: None })
    }

    /// Returns the file that records the previous driver. It is in `/run`, so a reboot removes it together with the
    /// binding.
    fn saved_driver_file(&self) -> PathBuf {
        self.host.path(format!("run/lanai-bound/{}", self.address()))
    }

    fn interfaces_file(&self) -> PathBuf {
        self.host.path(format!("run/lanai-bound/{}.interfaces", self.address()))
    }

    /// Returns the names that the function's network interfaces had before it was bound.
    pub(super) fn saved_interfaces(&self) -> Vec<String> {
        read_line(&self.interfaces_file()).unwrap_or_default().split_whitespace().map(String::from).collect()
    }

    fn driver_directory(&self, driver: &str) -> PathBuf {
        self.host.path("sys/bus/pci/drivers").join(driver)
    }

    fn driver_step(&self, driver: &str, file_name: &str) -> BindStep {
        BindStep::Write(self.driver_directory(driver).join(file_name), self.address().to_string())
    }

    fn override_step(&self, driver: &str) -> BindStep {
        BindStep::Write(self.path().join("driver_override"), driver.into())
    }

    fn check_bindable(&self, force: bool) -> Result<(), BindError> {
        let address = self.address();
        if self.is_bridge() {
            return Err(HostSetupError::Bridge(address).into());
        }
        if !force
            && let Some(usage) = self.find_usage().map_err(|cause| BindError::Inspect(address, cause))?
        {
            return Err(BindError::InUse { address, usage });
        }
        let virtual_functions = self.virtual_functions();
        Ok(virtual_functions
            .iter()
            .filter(|function| function.is_bound())
            .try_for_each(Function::check_not_open)?)
    }

    /// Fails if a process has the IOMMU group open: the kernel would block an unbind until it closes the function.
    fn check_not_open(&self) -> Result<(), HostSetupError> {
        let group_file = self.host.group_file(self.iommu_group()?);
        if fs::File::open(&group_file).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
            return Err(HostSetupError::GroupBusy { address: self.address(), group_file });
        }
        Ok(())
    }
}
