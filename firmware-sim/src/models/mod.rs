//! The built-in device models. No other module depends on a particular NIC's interface.

pub mod intel;
pub mod myri10g;
pub mod virtio;
pub mod z8e;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;
use std::sync::Arc;

use lanai_protocol::pci::PciId;
use lanai_protocol::virtio::Features;

use crate::cluster::{Cluster, ClusterError, Model};
use crate::device::{DeviceModel, DeviceParams, ModelFactory, Register};

fn box_factory<T: DeviceModel>(
    create: impl Fn(DeviceParams) -> lanai_hal::Result<T> + Send + 'static,
) -> ModelFactory {
    Box::new(move |params| Ok(Box::new(create(params)?)))
}

/// Returns the factory of `model`. `firmware` is the image of a model that runs one, or `None` for its default.
fn create_factory(model: Model, firmware: Option<&Path>) -> lanai_hal::Result<ModelFactory> {
    Ok(match model {
        Model::Myri10g => box_factory(myri10g::Myri10g::new),
        Model::Z8e => {
            let image: Arc<[u8]> = firmware.map_or_else(z8e::load_default_image, z8e::load_image)?.into();
            box_factory(move |params| z8e::Z8e::new(params, image.clone()))
        }
        Model::Ixgbe => box_factory(intel::IntelNic::new_82599),
        Model::Igb => box_factory(intel::IntelNic::new_82576),
        Model::VirtioNet => box_factory(|params| virtio::VirtioNet::new(params, Features::empty())),
        Model::VirtioNetSplit => box_factory(|params| virtio::VirtioNet::new(params, Features::RING_PACKED)),
    })
}

/// Returns the register table of the NIC with `id`, which is empty unless a built-in model has that ID.
pub fn find_registers(id: PciId) -> &'static [Register] {
    match id {
        lanai_protocol::myri10g::ID => myri10g::REGISTERS,
        _ if lanai_protocol::intel::i82599::IDS.contains(&id) => intel::I82599_REGISTERS,
        _ if lanai_protocol::intel::i82576::IDS.contains(&id) => intel::I82576_REGISTERS,
        lanai_protocol::virtio::pci::ID => virtio::REGISTERS,
        _ => &[],
    }
}

/// Returns a factory that creates the model which the validated `cluster` specifies for each NIC. `custom_factory`
/// replaces the top-level model.
pub(crate) fn create_cluster_factory(
    cluster: &Cluster,
    custom_factory: Option<ModelFactory>,
) -> Result<ModelFactory, ClusterError> {
    let mut is_custom = vec![custom_factory.is_some(); cluster.nodes];
    cluster.nics.iter().filter(|nic| nic.model.is_some()).for_each(|nic| is_custom[nic.node] = false);
    let (mut factories, mut known_indices) = (Vec::from_iter(custom_factory), BTreeMap::new());
    let mut factory_indices = vec![0; cluster.nodes];
    for (node, choice @ (model, firmware)) in
        cluster.list_models().into_iter().enumerate().filter(|(node, _)| !is_custom[*node])
    {
        if let Entry::Vacant(entry) = known_indices.entry(choice) {
            entry.insert(factories.len());
            let key = if firmware.is_some() { "firmware" } else { "model" };
            factories
                .push(create_factory(model, firmware).map_err(|error| ClusterError::invalid(key, error))?);
        }
        factory_indices[node] = known_indices[&choice];
    }
    Ok(Box::new(move |params| factories[factory_indices[params.id.nic]](params)))
}
