//! `lanai bind` and `lanai unbind`: bind NICs to `vfio-pci`, and restore their previous driver.

use std::io::{self, Write};

use lanai_driver::pci::{BindError, BindOptions, BindPlan, Function, Host, HostSetupError};

use crate::error::{CommandError, Result};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo lanai bind 03:00.0 03:00.1 --user $USER\n  sudo lanai bind eth1")]
pub(crate) struct BindArgs {
    #[command(flatten)]
    devices: DeviceArgs,
    /// Bind a NIC even if the host is using it or one of its SR-IOV virtual functions
    #[arg(long)]
    force: bool,
    /// Allow this user to open the NICs without root
    #[arg(long)]
    user: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct DeviceArgs {
    /// PCI addresses or network interface names, as shown by `lanai list`
    #[arg(required = true, value_name = "DEVICE")]
    names: Vec<String>,
    /// Print the steps as shell commands instead of executing them
    #[arg(long)]
    dry_run: bool,
}

impl DeviceArgs {
    /// Executes the `plan` of each device, and returns the devices that it changed.
    ///
    /// All plans are made before any is executed, so a rejected device leaves all devices unchanged.
    fn apply(
        self,
        plan: &dyn Fn(&Function) -> std::result::Result<BindPlan, BindError>,
    ) -> Result<Vec<Function>> {
        let find_function =
            |name: &String| Host::default().find_function(name).map_err(CommandError::invalid_input);
        let mut functions = self.names.iter().map(find_function).collect::<Result<Vec<_>>>()?;
        functions.sort_unstable_by_key(Function::address);
        functions.dedup();
        let mut plans = Vec::new();
        for function in functions {
            plans.push((plan(&function).map_err(CommandError::failed)?, function));
        }
        let mut changed_functions = Vec::new();
        for (plan, function) in plans {
            if self.dry_run {
                plan.steps().try_for_each(|step| writeln!(io::stdout(), "{step}"))?;
                continue;
            }
            plan.run().map_err(CommandError::failed)?;
            let driver = function.driver().unwrap_or_else(|| "no driver".into());
            writeln!(io::stdout(), "{} is bound to {driver}", function.address())?;
            changed_functions.push(function);
        }
        Ok(changed_functions)
    }
}

pub(crate) fn bind(args: BindArgs) -> Result<()> {
    let options = BindOptions { force: args.force, user: args.user };
    for function in args.devices.apply(&|function| function.plan_bind(&options))? {
        for error in function.find_setup_errors() {
            if matches!(error, HostSetupError::GroupNotViable { .. }) {
                eprintln!("{} cannot be opened yet: {error}", function.address());
            }
        }
    }
    Ok(())
}

pub(crate) fn unbind(devices: DeviceArgs) -> Result<()> {
    devices.apply(&Function::plan_unbind).map(drop)
}
