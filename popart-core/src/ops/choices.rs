//! Attributes that are one of a few words.

/// Declares an enum that is stored as text: `choices!(Side: Left = "left", Right = "right")`.
macro_rules! choices {
    ($Name:ident: $($Variant:ident = $word:literal $(| $synonym:literal)*),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $Name {
            $($Variant),+
        }

        impl std::str::FromStr for $Name {
            type Err = $crate::types::Error;

            fn from_str(word: &str) -> $crate::types::Result<Self> {
                match word {
                    $($word $(| $synonym)* => Ok(Self::$Variant),)+
                    _ => $crate::types::bail!("expected one of {:?}, but found {word:?}", [$($word),+]),
                }
            }
        }

        impl $Name {
            /// How an attribute spells it.
            pub(crate) fn word(self) -> &'static str {
                [$($word),+][self as usize]
            }
        }

        impl $crate::ir::AttributeValue for $Name {
            fn to_attribute(&self) -> Option<$crate::ir::Attribute> {
                Some($crate::ir::Attribute::String(self.word().into()))
            }

            fn from_attribute(attribute: &$crate::ir::Attribute) -> $crate::types::Result<Self> {
                <String as $crate::ir::AttributeValue>::from_attribute(attribute)?.parse()
            }
        }
    };
}

pub(crate) use choices;
