//! Fuzzes firmware images. Invariant: the driver and the NIC accept the same images, and an accepted image runs.

use lanai_driver::Error;
use lanai_driver::myri10g::Card;
use lanai_driver::seam::{DmaMemory, Region};
use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;
use lanai_firmware::models::myri10g::rules;
use lanai_protocol::myri10g::{BootRequest, Command, EepromStrings, FirmwareHeader, bar0};
use zerocopy::IntoBytes;

pub(super) fn make_seeds() -> Vec<Vec<u8>> {
    let image = |(offset, version): (u32, &str)| {
        let mut image = vec![0; offset as usize];
        image.extend(FirmwareHeader::new(version).as_bytes());
        image[bar0::HEADER_POINTER..][..4].copy_from_slice(&offset.to_be_bytes());
        image
    };
    let strings = EepromStrings(vec!["MAC=00:60:dd:00:00:10".into(), "SN=17".into()]).to_bytes().into();
    [(64, "1.4.57 -P- x"), (100, "1.4.3"), (0, "1.4.37")].map(image).into_iter().chain([strings]).collect()
}

pub(super) fn run(image: &[u8]) {
    let strings = EepromStrings::parse(image);
    assert!(strings.mac().is_none_or(|mac| mac.to_string().parse() == Ok(mac)));
    EepromStrings::parse(&strings.to_bytes());

    let simulation = Simulation::new(&Cluster { strict: true, ..Cluster::new(1) }).unwrap();
    let device = simulation.device(0).unwrap();
    match (FirmwareHeader::from_image(image), Card::open_with(&device, Some(image))) {
        (Ok(header), loaded) if header.check_supported().is_err() => {
            assert!(matches!(loaded, Err(Error::Invalid(_))));
        }
        (Ok(header), Ok(card)) => {
            let prefix = |text: String| String::from_iter(text.chars().take(32));
            assert_eq!(prefix(card.read_header().unwrap().version()), prefix(header.version()));
            card.ask(Command::RESET, 0).unwrap();
            assert_eq!(simulation.status().violations, []);
        }
        (Err(_), Err(Error::Invalid(_))) => {
            let (_card, page) = (Card::open(&device).unwrap(), DmaMemory::new(&device, 4).unwrap());
            let skip = BootRequest::IMAGE_SKIP;
            let arguments = [bar0::STAGING + skip, image.len().saturating_sub(skip), skip, 0];
            let request = BootRequest::new(page.address(), arguments.map(|word| word as u32));
            device.write(Region::Bar(0), bar0::STAGING, image).unwrap();
            device.write(Region::Bar(0), bar0::HANDOFF, request.as_bytes()).unwrap();
            assert_eq!(simulation.status().violations[0].rule, rules::BAD_FIRMWARE);
        }
        (header, card) => {
            panic!("parsing the header returned {header:?}, but loading returned the error {:?}", card.err())
        }
    }
}
